import sys

from offline_replay.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
