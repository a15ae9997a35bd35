"""The second runner: any other causal model, through transformers and PEFT, under the same engine."""
