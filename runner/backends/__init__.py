"""Where answers come from: OpenAI-compatible servers, vLLM and local models."""
