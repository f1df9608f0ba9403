"""A predicted mask in the formats that viewers open, on the scan's own grid."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scipy import ndimage

from fedmaf_flwr.image_io.dicom.stack import DicomSource
from fedmaf_flwr.image_io.source import ScanSource
from fedmaf_flwr.image_io.volume import VolumeSource
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry
from fedmaf_flwr.storage.files import write_atomically

Mask = NDArray[np.bool_]

_RESAMPLED_STEP_BOUNDS_MM = (0.5, 1.0)


def get_result_title(out_of_distribution: bool) -> str:
    """Return the title in a result's header, which says if the scan is `out_of_distribution`."""
    return "Haemorrhage, FedMAF: research use only" + ", OUT OF DISTRIBUTION" * out_of_distribution


def write_masks(
    directory: Path,
    source: ScanSource,
    mask: Mask,
    model_digest: str,
    *,
    out_of_distribution: bool = False,
) -> list[str]:
    """Write `mask`, in the canonical axis order of `source`, to `directory`. Return any notes.

    The files' headers name `model_digest` and say if the scan is `out_of_distribution`.
    """
    title = get_result_title(out_of_distribution)
    if not isinstance(source, VolumeSource):
        _write_png_masks(directory, source, mask, title)
        return []
    notes = _write_nifti_mask(directory / "mask.nii.gz", source.geometry, mask, title)
    if isinstance(source, DicomSource):
        from fedmaf_flwr.prediction.dicom_seg import build_segmentation  # highdicom loads slowly.

        try:
            segmentation = build_segmentation(source, mask, model_digest, title)
        except Exception as error:  # highdicom raises many types for invalid source headers.
            return [*notes, f"Its headers allow no DICOM SEG ({type(error).__name__})."]
        with write_atomically(directory / "mask.dcm") as temporary_path:
            segmentation.save_as(temporary_path)
    return notes


def _write_png_masks(directory: Path, source: ScanSource, mask: Mask, title: str) -> None:
    png_info = PngInfo()
    png_info.add_text("Title", title)
    for number, plane in zip(source.slice_numbers, mask, strict=True):
        if plane.any():
            with write_atomically(directory / f"mask-{number}.png") as temporary_path:
                Image.fromarray(plane).save(temporary_path, "PNG", pnginfo=png_info)


def _write_nifti_mask(path: Path, geometry: VolumeGeometry, mask: Mask, title: str) -> list[str]:
    voxels, affine, notes = geometry.to_file_order(mask).view(np.uint8), geometry.affine, []
    if geometry.origins is not None:
        voxels, affine = _resample_evenly(voxels, affine, geometry.origins)
        title, step = f"{title}. Resampled", np.linalg.norm(affine[:3, 2])
        notes = [f"Its steps are uneven, so mask.nii.gz is resampled to steps of {step:.2g} mm."]
    image: Any = nibabel.Nifti1Image(voxels, affine)
    image.header["descrip"] = title
    image.header.set_xyzt_units("mm")
    image.set_sform(affine, "scanner")
    if np.allclose(image.get_qform(), affine, atol=1e-3):  # A qform cannot hold a tilt's shear.
        image.set_qform(affine, "scanner")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
    return notes


def _resample_evenly(
    voxels: NDArray[Any], affine: FloatArray, origins: FloatArray
) -> tuple[NDArray[Any], FloatArray]:
    """Resample slices at uneven `origins` to thin, even ones, by nearest neighbour."""
    # Each origin in voxel coordinates. Its first two coordinates shift the slice in its plane.
    coordinates = nibabel.affines.apply_affine(np.linalg.inv(affine), origins)
    heights, voxel_mm = coordinates[:, 2], np.linalg.norm(affine[:3, 2])
    steps = np.diff(heights)
    low, high = heights[0] - steps[0] / 2, heights[-1] + steps[-1] / 2
    target_step_mm = np.clip(steps.min() * voxel_mm / 4, *_RESAMPLED_STEP_BOUNDS_MM)
    slice_count = round((high - low) * voxel_mm / target_step_mm)
    step = (high - low) / slice_count
    nearest = np.searchsorted(heights[:-1] + steps / 2, low + step * (np.arange(slice_count) + 0.5))
    resampled = np.zeros((*voxels.shape[:2], slice_count), np.uint8, order="F")
    for index in np.flatnonzero(voxels.any(axis=(0, 1))):
        plane = ndimage.shift(voxels[..., index], coordinates[index, :2].round(), order=0)
        resampled[..., nearest == index] = plane[..., None]
    scaling = np.diag([1, 1, step, 1])
    scaling[2, 3] = low + step / 2
    return resampled, affine @ scaling
