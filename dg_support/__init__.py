"""What users need beyond the paper. It builds on dg_common, datasets and evaluate, and knows no detector by name.

The eight files enter it through `dg_common.import_support`. docs/code.md lists the modules.
"""
