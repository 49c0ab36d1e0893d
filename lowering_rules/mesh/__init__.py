"""Running a primitive shard by shard, as its `Split` says: on Explicit axes, and on Auto ones.

On each device the primitive is bound, and so lowered, once more with that device's shapes.
"""
