"""Where workers live: on Ray, or in the calling process."""
