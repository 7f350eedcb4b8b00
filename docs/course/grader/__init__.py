"""The checks that grade.py runs, a file for each stage, and the fakes that they run on."""
