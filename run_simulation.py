"""`fedmaf simulate`, under the name that Flower's users expect."""

import sys

from fedmaf_flwr.cli.main import main

if __name__ == "__main__":
    main(["simulate", *sys.argv[1:]])
