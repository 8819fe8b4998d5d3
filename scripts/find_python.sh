#!/bin/sh
# Usage: find_python.sh VERSION...
# Prints the path of a working interpreter for the first VERSION (such as 3.14) on PATH. Exits with 1 if there is none.
set -fu
cd /  # pyenv's shims fail in a directory whose .python-version names a version that is not installed
IFS=:
for version; do
    probe="import sys; '%d.%d' % sys.version_info[:2] == '$version' or sys.exit(1); print(sys.executable)"
    for directory in $PATH; do
        for python in "$directory/python$version" "$directory/python3"; do
            [ -x "$python" ] || continue
            # A pyenv shim runs only the selected version.
            { "$python" -c "$probe" || PYENV_VERSION=$version "$python" -c "$probe"; } 2>/dev/null && exit
        done
    done
done
exit 1
