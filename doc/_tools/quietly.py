"""Run an example so that it prints the same each time: python quietly.py FILE.

Ray's threads print "(raylet) A worker died" at any later moment, so only the main thread prints.
An uncaught exception prints its name and its message, without the frames.
"""

import os
import runpy
import sys
import threading
import traceback


def write_from_main_thread(text, write=sys.stdout.write):
    return write(text) if threading.current_thread() is threading.main_thread() else len(text)


if __name__ == "__main__":
    sys.stdout.write = write_from_main_thread
    sys.argv.pop(0)
    sys.path[0] = os.getcwd()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        print(*traceback.format_exception_only(error))
        raise
