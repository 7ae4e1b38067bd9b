"""Every private interface that the package relies on, and the work-arounds that need them, in a file for each subject.

Each name offered here has a test in `tests/private/`. This imports none of the files, since one is slow.
"""
