"""The job behind `shardwise train`: fine-tune a causal language model on a data file. Not a public interface.

| Module | Its job |
|---|---|
| `settings` | what the flags and the config file say |
| `text_files`, `tables`, `json_files`, `records` | a data file's records, each with the line that it came from |
| `examples`, `packing` | records as tokens and targets, packed into sequences on disk |
| `out_folder`, `prepare`, `first_rank` | whose `--out` it is; all that is checked before training, on rank 0 |
| `model`, `job` | the model, its loss and optimizer; the run |
| `logs`, `plot` | what a run leaves to look at |
"""
