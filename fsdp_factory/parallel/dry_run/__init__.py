"""The dry run: finding out what a model computes, and whether a split keeps that, without its weights.

`DryRun` owns the proxy model, its inputs and the answers so far. TP, SP, CP and modalities each bring a
check. torch's fake tensors cannot serve here, since the checks compare values.
"""
