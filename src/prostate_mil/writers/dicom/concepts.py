"""Coded concepts shared by the DICOM objects, including private codes for non-standard terms."""

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

MANUFACTURER = "prostate-mil"
PRIVATE_CODING_SCHEME = "99PROSTATEMIL"


def create_private_code(value: str, meaning: str) -> Code:
    """Return a code in this package's private coding scheme."""
    return Code(value, PRIVATE_CODING_SCHEME, meaning)


REGION_CODE = create_private_code("REGION", "Region of attention")
LESION_CODE = codes.SCT.Lesion
ZONE_CODES = {
    "peripheral": codes.SCT.PeripheralZoneOfTheProstate,
    "transition": codes.SCT.TransitionZoneOfTheProstate,
    None: codes.SCT.Prostate,
}
