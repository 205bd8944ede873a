"""Data parallelism that outlives any of its workers. Internal.

    leader ▸ process_group ▸ transport ▸ process_group ▸ replica

The `leader` is the engine's `Collective`: it runs the loop, and gives the other workers orders. Each worker is a
`replica` that computes a share. They find each other at the `rendezvous`, and `membership` tells who is alive.
"""
