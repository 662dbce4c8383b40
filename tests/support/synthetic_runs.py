"""Run directories written directly from rows, without running an audit."""

from blindprobe.options.audit import ThreatOptions
from blindprobe.report.api import Results
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Row, RowDetail, Status
from blindprobe.store.run_store import RunStore
from blindprobe.threat.model import ThreatModel

DEFAULT_THREAT_OPTIONS = {
    "access": None,
    "goal": "untargeted",
    "norm": "linf",
    "eps": 8 / 255,
    "pixels": "8bit",
    "budget": 100,
}


def make_row(image, status, queries=100, attack="square", **columns):
    return Row(image=str(image), attack=attack, status=Status(status), queries=queries, **columns)


def make_rows_by_status(**counts_by_status):
    """Return one row per image, with the given count of each status, as in `make_rows_by_status(broken=2, held=1)`."""
    return [
        make_row(f"{status}{index}.png", status) for status, count in counts_by_status.items() for index in range(count)
    ]


def make_record(rows, **settings):
    default_settings = {
        "victim": "model.onnx",
        "images": "photos",
        "image_count": len({row.image for row in rows}),
        "attacks": {row.attack: {} for row in rows} or {"square": {}},
        "seed": 0,
    }
    threat_options = DEFAULT_THREAT_OPTIONS | {
        name: settings.pop(name) for name in DEFAULT_THREAT_OPTIONS if name in settings
    }
    settings["threat"] = ThreatModel.from_options(
        ThreatOptions.from_python(threat_options | {"eps": threat_options["eps"] or "min"})
    )
    return RunRecord(**default_settings | settings)


def make_run(directory, rows, detail=None, **settings):
    """Write `rows` and a run record with `settings` to `directory`, and return the loaded `Results`."""
    indices_by_image = {image: index for index, image in enumerate(dict.fromkeys(row.image for row in rows))}
    with RunStore(directory, write=True) as store:
        store.save_record(make_record(rows, **settings))
        for row in rows:
            store.save_pixel_digest(row.image, b"same pixels in every run")
            store.save_row(indices_by_image[row.image], row, detail or RowDetail())
    return Results.load(directory)
