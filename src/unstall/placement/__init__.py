"""What a model costs on given hardware, and where each part of it should go. Nothing here touches a device."""
