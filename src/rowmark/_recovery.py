"""Publish what the log names, and clear away what it doesn't. Every step is safe to repeat."""

from collections.abc import Iterable

from rowmark._checkpoint import (
    QUARANTINED,
    ROWS,
    STAGED,
    STAGING,
    VISIBLE,
    Checkpoint,
    epoch_of,
    parse_name,
)


def publish(checkpoint: Checkpoint, name: str) -> None:
    """Move a logged part into view. A newer run may have done so already."""
    visible = VISIBLE.format(name)
    output = checkpoint.output
    if not output.move(STAGED.format(name), visible) and output.info(visible) is None:
        checkpoint.refuse([f"Part {visible} vanished between staging and publishing"])


def quarantine(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    for name in names:
        # The staged copy goes first, so that an old driver has nothing left to publish.
        for template in (STAGED, VISIBLE):
            checkpoint.output.move(template.format(name), QUARANTINED.format(name))


def recover(checkpoint: Checkpoint, below: int) -> None:
    """Finish what runs with an epoch under ``below`` left half done. They can commit no more."""
    ledger, output, store = checkpoint.ledger, checkpoint.output, checkpoint.store
    if ledger.forgotten:
        visible = output.files(hidden=False)
        quarantine(checkpoint, [n for n in ledger.forgotten if VISIBLE.format(n) in visible])

    def settle(name: str) -> None:
        if name in ledger.parts:
            publish(checkpoint, name)
        else:
            output.delete(STAGED.format(name))

    def older(paths: Iterable[str], template: str) -> list[str]:
        names = (parse_name(path, template) for path in sorted(paths))
        return [name for name in names if name and epoch_of(name) < below]

    list(output.each(settle, older(output.files(STAGING), STAGED)))
    needed = set() if ledger.freed else {part.rows[0] for part in ledger.parts.values()}
    unused = older(store.files("rows").keys() - needed, ROWS)
    list(store.each(store.delete, map(ROWS.format, unused)))
