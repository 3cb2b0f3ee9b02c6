"""Does one study for a server: `python -m gridfleet.web.pages.worker DB NAME`."""

import os
import pickle
import sys
from pathlib import Path

from gridfleet.run.subprocesses import leave_with_parent
from gridfleet.web.pages.analyses import study

if __name__ == "__main__":
    leave_with_parent()
    os.nice(10)  # the daemons come first
    _, database, name = sys.argv
    pickle.dump(study(Path(database), name), sys.stdout.buffer)
