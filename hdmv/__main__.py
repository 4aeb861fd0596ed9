"""Run the command line as ``python -m hdmv``."""

from hdmv.cli.main import main

if __name__ == "__main__":
    main()
