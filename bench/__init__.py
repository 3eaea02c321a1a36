"""The benchmark suite.

`suite` times the engine on this machine through its `parts`, and `remote` times any server. Both send the requests of
`workloads`, and write the file that `results` describes. `report` and `charts` present such files.
"""
