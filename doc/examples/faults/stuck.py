import threading
from concurrent.futures import Future


def within(seconds, call):
    """Return the call's result, or say that it hangs."""
    future = Future()

    def run():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
    return future.result() if future.done() else f"still waiting after {seconds} s"
