"""The position of a volume's voxels in the patient, and the canonical axis order."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

# Slices ascend, the nose is at row 0, and the patient's left is at the last column.
_CANONICAL_ORIENTATION = orientations.axcodes2ornt("SPL")

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class VolumeGeometry:
    """Voxel positions in RAS millimetres. `shape`, `affine` and `origins` are in file order."""

    shape: tuple[int, ...]
    affine: FloatArray  # If the steps are uneven, it is exact for the first and last slice.
    reorientation: FloatArray  # From file order to canonical order, in nibabel's notation.
    spacing: tuple[float, float]  # Of the canonical rows and columns.
    slice_thicknesses: FloatArray | None  # The slab that each canonical slice represents.
    origins: FloatArray | None = None  # Of each slice, if `affine` does not give them.

    @classmethod
    def from_affine(cls, shape: tuple[int, ...], affine: FloatArray) -> Self:
        """Build the geometry of a volume of `shape` from its non-singular voxel-to-RAS `affine`."""
        edges = affine[:3, :3]
        reorientation = orientations.ornt_transform(
            orientations.io_orientation(affine), _CANONICAL_ORIENTATION
        )
        axes = np.argsort(reorientation[:, 0])
        _, row_step, column_step = edges.T[axes]
        spacing = float(np.linalg.norm(row_step)), float(np.linalg.norm(column_step))
        # With gantry tilt, a slab is thinner than the table step.
        thickness = abs(np.linalg.det(edges)) / np.linalg.norm(np.cross(row_step, column_step))
        return cls(shape, affine, reorientation, spacing, np.full(shape[axes[0]], thickness))

    @property
    def canonical_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in np.argsort(self.reorientation[:, 0]))

    @property
    def file_indices(self) -> range:
        """The index of each canonical slice along the file's slice axis."""
        (direction,) = self.reorientation[self.reorientation[:, 0] == 0, 1]
        return range(self.canonical_shape[0])[:: int(direction)]

    def to_canonical_order(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Transpose and flip `voxels` from file order to canonical order."""
        return np.asarray(orientations.apply_orientation(voxels, self.reorientation))

    def to_file_order(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Transpose and flip `voxels` from canonical order to file order."""
        inverse = orientations.ornt_transform(
            _CANONICAL_ORIENTATION, orientations.io_orientation(self.affine)
        )
        return np.asarray(orientations.apply_orientation(voxels, inverse))

    def compute_slice_affine(self, index: int) -> FloatArray:
        """Return the affine that maps (0, row, column) of canonical slice `index` to RAS."""
        affine: FloatArray = self.affine @ orientations.inv_ornt_aff(self.reorientation, self.shape)
        affine[:3, 3] += affine[:3, 0] * index
        if self.origins is not None:
            file_index = self.file_indices[index]
            affine[:3, 3] += self.origins[file_index] - self.affine[:3] @ [0, 0, file_index, 1]
        return affine

    def compute_volume_ml(self, mask: NDArray[np.bool_]) -> float | None:
        """Return the volume of the canonical `mask`, or None if slice thickness is unknown."""
        if self.slice_thicknesses is None:
            return None
        areas = np.count_nonzero(mask, axis=(1, 2)) * np.prod(self.spacing)
        return float(areas @ self.slice_thicknesses / 1000)
