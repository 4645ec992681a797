"""`StudyPipeline`, which processes one study, and `OutputStore`, which protects the results."""
