import sys

_, wanted, release, folder = sys.argv
own = f"{sys.version_info.major}.{sys.version_info.minor}"
if wanted and own != wanted:
    sys.exit(f"{sys.executable} is Python {own}, and the driver runs Python {wanted}; set the group's `python`")
sys.path += [folder] if folder else []
try:
    import rankwise._process
except ImportError as cause:
    sys.exit(f"{sys.executable} cannot import rankwise ({cause}); install it there, or set the group's `python`")
rankwise._process.main(release)
