import sys

from vesselseg.cli import main

sys.exit(main(["segment", *sys.argv[1:]]))
