import sys

from inferloom._cli import main

sys.exit(main())
