"""`python -m glasswork_workbench` is the `glasswork` command."""

from glasswork_workbench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
