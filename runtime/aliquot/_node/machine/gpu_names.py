"""The names of GPU models. Each function returns ours, and Ray's if that differs."""

import re

Names = tuple[str | None, str | None]

_BRANDS = {"NVIDIA", "Tesla", "GeForce", "Quadro", "GRID"}
_AMD_BY_PCI_ID = {
    "0x66a1": "AMD-Instinct-MI50",
    "0x6798": "AMD-Radeon-R9-200-HD-7900",
    "0x6799": "AMD-Radeon-HD-7900",
    "0x679a": "AMD-Radeon-HD-7900",
    "0x679b": "AMD-Radeon-HD-7900",
    "0x738c": "AMD-Instinct-MI100",
    "0x7408": "AMD-Instinct-MI250X",
    "0x740c": "AMD-Instinct-MI250X-MI250",
    "0x740f": "AMD-Instinct-MI210",
    "0x74a0": "AMD-Instinct-MI300A",
    "0x74a1": "AMD-Instinct-MI300X-OAM",
    "0x74a2": "AMD-Instinct-MI308X-OAM",
    "0x74a5": "AMD-Instinct-MI325X-OAM",
    "0x74a9": "AMD-Instinct-MI300X-HF",
    "0x75a0": "AMD-Instinct-MI350X-OAM",
    "0x75a3": "AMD-Instinct-MI355X-OAM",
}


def of_nvidia(name: str) -> Names:
    """Ours ends at the first word with a digit, and has no brand: "A100", or "RTX-4090"."""
    words = [word for word in re.split(r"[\s-]+", name) if word and word not in _BRANDS]
    rays = _up_to_number(re.split(r"[\s-]+", name)[1:])
    if not (rays.isupper() and re.search(r"\d", rays)):  # Ray shortens only a name in capitals.
        rays = "-".join(name.removeprefix("NVIDIA ").split())
    return _distinct(_up_to_number(words), rays)


def of_amd(product: str, pci_id: str) -> Names:
    return _distinct("-".join(product.split()), _AMD_BY_PCI_ID.get(pci_id.strip(), ""))


def _up_to_number(words: list[str]) -> str:
    numbered = (position for position, word in enumerate(words) if re.search(r"\d", word))
    return "-".join(words[: next(numbered, len(words)) + 1])


def _distinct(ours: str, rays: str) -> Names:
    return ours or rays or None, rays if ours and rays not in ("", ours) else None
