"""Messages to plain values and back. Protobuf types stop here."""
