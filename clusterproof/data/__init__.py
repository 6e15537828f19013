"""Converting and verifying TFRecords, and the rules about data and storage that validation shares."""
