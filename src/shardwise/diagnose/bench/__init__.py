"""The benchmark: the same training step under shardwise and under what a user would otherwise run.

| Module | Its job |
|---|---|
| `workloads` | the models and their inputs |
| `engines` | one training step under each engine |
| `trial` | time one engine on one workload, in processes of their own |
| `report` | pool the trials into figures, and check that the losses agree |
| `chart` | draw the figures |
"""
