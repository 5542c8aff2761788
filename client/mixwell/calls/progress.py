"""A progress bar for terminals and notebooks."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Update = Callable[[int, str], None]  # how much is done, and a note


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Update]:
    """With `show` None, draws only where somebody is watching."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    notebook = hasattr(shell, "kernel")
    if not total or not (show or (show is None and (notebook or sys.stderr.isatty()))):
        yield lambda done, note: None
    elif notebook:
        display = sys.modules["IPython"].display.display
        area = display({"text/plain": label}, raw=True, display_id=True)

        def update(done: int, note: str) -> None:
            text = f"{done:,}/{total:,} {note}"
            bar = f'{label} <progress value="{done}" max="{total}"></progress> {text}'
            area.update({"text/html": bar, "text/plain": f"{label} {text}"}, raw=True)

        yield update
    else:
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        console = Console(stderr=True)
        with progress.Progress(f"{label:9}", *columns, "{task.description}", console=console) as bars:
            task = bars.add_task("", total=total)
            yield lambda done, note: bars.update(task, completed=done, description=note)
