import sys

_, wanted, release, folder = sys.argv
own = f"{sys.version_info.major}.{sys.version_info.minor}"
if wanted and own != wanted:
    sys.exit(f"{sys.executable} is Python {own}, and the driver runs Python {wanted}; set the group's `python`")
if not hasattr(sys.flags, "safe_path"):
    sys.exit(f"{sys.executable} is Python {own}, and Rankwise needs 3.11 or later; set the group's `python`")
# What `-P` does, at which an older Python would have stopped with no useful message.
if not sys.flags.safe_path:
    del sys.path[0]
sys.path += [folder] if folder else []
try:
    import rankwise._process
except ImportError as cause:
    sys.exit(f"{sys.executable} cannot import rankwise ({cause}); install it there, or set the group's `python`")
rankwise._process.main(release)
