"""Pulumi components, and the program that picks among them by the config key `target`.

Pulumi puts this folder first on `sys.path`, so no module here may share its name with an SDK.
"""

if __name__ == "stacks":  # in a checkout, this would load a second copy of every module
    raise ImportError("import this as clusterproof.stacks")
