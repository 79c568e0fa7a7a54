from covey.cli import console

raise SystemExit(console())
