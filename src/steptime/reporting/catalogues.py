"""Lists of models and devices. People get the columns that fit in a terminal; CSV and JSON get all of them."""

import re
from collections.abc import Sequence

from steptime.reporting.tables import Format, write_rows
from steptime.reporting.units import count, size
from steptime.reporting.view import Row
from steptime.spec.device import Device

# Up to this many devices are shown in the order in which they were asked for.
_FEW = 10


def write_models(rows: Sequence[Row], format: Format) -> None:
    write_rows(rows if format.is_for_programs else [_model_row(row) for row in rows], format)


def write_devices(devices: Sequence[Device], format: Format) -> None:
    if format.is_for_programs:
        write_rows([_device_record(device) for device in devices], format)
        return
    # Each vendor's devices together, and m2-8c before m2-10c.
    ordered = sorted(devices, key=_listing_order) if len(devices) > _FEW else devices
    write_rows([_device_row(device) for device in ordered], format)


def _listing_order(device: Device) -> tuple[str, str]:
    return device.vendor or "other", re.sub(r"\d+", lambda number: number[0].zfill(6), device.name)


def _device_record(device: Device) -> Row:
    return device.model_dump(exclude={"version"}) | {
        "driver_names": "+".join(device.driver_names),
        "other_sizes": "+".join(f"{size.memory_gb:g}" for size in device.other_sizes),
        "estimated": "+".join(device.estimated),
        "vendor": device.vendor,
    }


def _model_row(row: Row) -> Row:
    params, active, kv_bytes = (float(row[name] or 0) for name in ("params", "active_params", "kv_bytes_per_token"))
    return {
        "name": row["name"],
        "params": count(params),
        "active": count(active) if active < params else None,
        "layers": row["layers"],
        "context": row["context"],
        "KV/token": size(kv_bytes),
        "weights": row["quantization"],
    }


def _device_row(device: Device) -> Row:
    dtype = next(dtype for dtype in ("bf16", "fp16", "fp32") if device.supports(dtype))
    sizes, has_link = device.sizes_gb, device.type == "gpu" and device.gpus_per_node > 1
    return {
        "name": device.name,
        "memory": f"{sizes[0]:g}-{sizes[-1]:g} GB" if len(sizes) > 1 else size(device.memory_bytes),
        "GB/s": device.memory_gbps,
        "TFLOP/s": device.peak_flops(dtype) / 1e12,
        "in": dtype,
        "fp8": device.fp8_tflops,
        "link GB/s": f"{device.link} {device.link_gbps:g}" if has_link else None,
    }
