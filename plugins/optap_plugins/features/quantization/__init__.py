"""The features that apply a number format at a site: ``fake_quant``, ``keep_precision``, ``quant_stats``."""
