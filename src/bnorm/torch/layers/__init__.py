"""The layers, and how other tools see them.

`modules` has the classes that users import, all built on `base`. `takeover` turns PyTorch's layers
into those, and other people's into `subclasses` of their own classes, among them the `frozen` ones.
"""
