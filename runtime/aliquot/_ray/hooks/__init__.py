"""What Ray's libraries ask of Ray's core besides its public API, each built on a feature of aliquot's."""
