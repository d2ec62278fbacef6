"""`looseknit train`, whose commands are the tasks."""

from cyclopts import App

from looseknit.cli import dense, fm

app = App(name="train", help="Train a model for a task, and write a run folder.")
for task in (dense.image, dense.text, dense.lm, dense.table, dense.tracks, fm.fm):
    app.command(task)
app.default(dense.own)
