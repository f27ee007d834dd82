"""From source records to cached, encoded datasets."""
