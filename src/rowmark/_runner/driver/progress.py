"""Show progress: a bar on a terminal, and a log line elsewhere."""

import sys
import time

from tqdm import tqdm

from rowmark._text import say

LOG_EVERY_S = 10


class Progress:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self._started = self._logged = time.monotonic()
        self._bar = tqdm(
            desc="rowmark", total=total, unit=" rows", disable=not sys.stderr.isatty(), smoothing=0
        )

    def update(self, rows: int) -> None:
        now = time.monotonic()
        self._bar.update(rows - self._bar.n)
        if self._bar.disable and now - self._logged >= LOG_EVERY_S:
            self._logged, rate = now, rows / (now - self._started)
            of_total = "" if self.total is None else f" of {self.total:,}"
            line = f"{rows:,}{of_total} rows finished, {rate:,.1f} rows/s"
            if self.total and rate:
                line += f", {tqdm.format_interval((self.total - rows) / rate)} left"
            say(line)

    def close(self) -> None:
        self._bar.close()
