"""The SHA-256 of each saved image, so that a reader can confirm that a file is the one that was verified."""

from blindprobe.formatting import to_printable
from blindprobe.report.api import Results
from blindprobe.report.export import open_atomic
from blindprobe.store.images import hash_file

CHECKSUMS_FILE = "SHA256SUMS"


def write_checksums(results: Results) -> dict[str, str]:
    """Write the checksums in `sha256sum` format, and return them by relative path.

    Files that are missing or outside the run directory are omitted.
    """
    run_directory = results.folder.resolve()
    files = {file for row in results.rows for file in (row.file, row.sent_file, row.ceiling_file, row.clean_file)}
    hashes = {}
    for file in sorted(filter(None, files)):
        path = (run_directory / file).resolve()
        if path.is_relative_to(run_directory) and path.is_file():
            hashes[file] = hash_file(path)
    with open_atomic(results.folder / CHECKSUMS_FILE) as output:
        output.writelines(f"{digest}  {to_printable(file)}\n" for file, digest in hashes.items())
    return hashes
