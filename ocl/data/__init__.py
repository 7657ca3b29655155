"""Sources, order, decoding and the loader. Nothing here touches an accelerator."""
