external:
  incumbent: {url: "http://127.0.0.1:8900/v1", model: big-model, price: {input: 2.5, output: 10}}
gateway: {log_requests_days: 30}
