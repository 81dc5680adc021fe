from ingle.cli.main import main

raise SystemExit(main())
