"""Killing a process at a chosen file operation, which Python's audit events show."""

import os
import signal
import sys


def until_change(moment, folders, function, *arguments, **options):
    """Call the function, and die before the nth change to a lasting name in these folders."""
    folders, seen = tuple(map(os.path.abspath, folders)), []

    def watch(event, paths):
        if event in ("os.rename", "os.remove"):
            path = str(paths[event == "os.rename"])
            if ".tmp" not in path and path.startswith(folders):
                seen.append(path)
                if len(seen) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    function(*arguments, **options)
