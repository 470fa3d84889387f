"""What a worker knows of its driver."""

# Then whatever another group may read goes as MessagePack.
is_rust = False
