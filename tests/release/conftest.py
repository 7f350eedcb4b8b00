# The tests of peers are slow and need git, so they run only when pytest is given their folder.
collect_ignore = ["peers"]
