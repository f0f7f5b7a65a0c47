"""Models and evaluations.

The stages and all that they import are free of torch. They hand the work to child processes, which
import the modules that need it.
"""
