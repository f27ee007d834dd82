"""The Hugging Face Hub's license ids, and the license of a model that was trained on several sources."""

import re
from collections.abc import Iterable

# From https://huggingface.co/docs/hub/repositories-licenses.
_HUB_LICENSE_LIST = """
afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0
cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0
cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 gemma gfdl gpl
gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 lppl-1.3c mit mpl-2.0 ms-pl
ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
"""
HUB_LICENSES = frozenset(_HUB_LICENSE_LIST.split())


def is_open_license(license_id: str) -> bool:
    return bool(re.fullmatch(r"mit|apache-2\.0|cc0-1\.0|cc-by(-sa)?-[\d.]+", license_id))


def combine_licenses(license_ids: Iterable[str]) -> str:
    """Return the id that all sources share; "unknown" if all known ones are open; otherwise "other" (restricted)."""
    distinct_ids = set(license_ids)
    if len(distinct_ids) == 1:
        return distinct_ids.pop()
    if "unknown" in distinct_ids and all(map(is_open_license, distinct_ids - {"unknown"})):
        return "unknown"
    return "other"
