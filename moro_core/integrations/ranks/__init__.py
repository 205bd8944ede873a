"""Healing a script that trains on several ranks, with DistributedDataParallel or FSDP2.

Every rank runs the script's own loop, and only rank 0, the leader, has the engine's trainer. Wherever the loop needs a
decision, the ranks wait for each other. The leader decides, and the followers carry out its orders meanwhile.

Under DDP, a step's passes go around the wrapper, so they do not communicate, and each rank can repeat its own. The
gradients are averaged once all ranks have said that they have theirs. Under FSDP2 the passes have to communicate, so
the ranks vote before each collective (`fsdp_vote.py`).
"""
