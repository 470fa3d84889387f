"""`python -m rankwise` is the `rankwise` command."""

from ._command import main

raise SystemExit(main())
