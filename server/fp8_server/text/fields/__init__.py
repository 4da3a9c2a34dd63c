"""What a request may ask for, under the names that OpenAI and vLLM use. HTTP and `LLM` share these."""
