"""Pulumi components, and the program that picks among them by the config key `target`.

Pulumi puts this folder first on `sys.path`, so no module here may share its name with an SDK.
"""
